"""A quick test that this machine's fast paths load and agree with their references."""

import torch

from leadline.nn import cfc, scan
from leadline.nn.cfc import reference as cfc_reference
from leadline.nn.scan import reference as scan_reference


def kernel_problem(device: torch.device) -> str | None:
    generator = torch.Generator().manual_seed(0)
    try:
        z, v = torch.randn(2, 3, 40, 16, generator=generator).to(device)
        reset, initial = z[..., 0] > 2, v[:, 0]
        cell = z, v[0, :16] / 8, z[0, 0].sigmoid(), reset, initial
        pairs = {
            "scan": (scan.gated_scan(z, v, reset, initial), scan_reference.gated_scan(z, v, reset, initial)),
            "CfC": (cfc.cfc_scan(*cell), cfc_reference.cfc_scan(*cell)),
        }
        with torch.no_grad():
            pairs["forecasting CfC"] = cfc.cfc_scan(*cell), pairs["CfC"][1]
    except Exception as error:  # whatever a driver or a compiler raises is the finding
        return f"{type(error).__name__}: {error}"
    wrong = [name for name, (fast, plain) in pairs.items() if not torch.allclose(fast, plain, atol=1e-4)]
    return f"the {' and the '.join(wrong)} kernel gave wrong results" if wrong else None
