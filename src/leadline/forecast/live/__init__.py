"""Forecasts one update at a time: for one instrument in native code, and for many in one GPU graph."""
