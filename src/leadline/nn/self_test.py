"""A quick test that this machine's fast paths load and agree with their references."""

import torch

from leadline.nn import cfc, scan
from leadline.nn.cfc import reference as cfc_reference
from leadline.nn.scan import reference as scan_reference


def kernel_problem(device: torch.device) -> str | None:
    """Returns what is wrong with the recurrences on this device, or None if they work."""
    try:
        z, v = torch.randn(2, 3, 40, 16, generator=torch.Generator().manual_seed(0)).to(device)
        scan_inputs = z, v, z[..., 0] > 2, v[:, 0]
        cfc_inputs = z, v[0, :16] / 8, z[0, 0].sigmoid(), *scan_inputs[2:]
        pairs = {"scan": (scan.gated_scan(*scan_inputs), scan_reference.gated_scan(*scan_inputs))}
        pairs["CfC"] = cfc.cfc_scan(*cfc_inputs), cfc_reference.cfc_scan(*cfc_inputs)
        with torch.no_grad():
            pairs["forecasting CfC"] = cfc.cfc_scan(*cfc_inputs), pairs["CfC"][1]
    except Exception as error:  # whatever a driver or a compiler raises is the problem to report
        return f"{type(error).__name__}: {error}"
    wrong = [name for name, (fast, reference) in pairs.items() if not torch.allclose(fast, reference, atol=1e-4)]
    return f"the {' and the '.join(wrong)} kernel gave wrong results" if wrong else None
