"""Loading and building transformers' models. Importing this refuses a version that cannot work."""

from optlinear.loading.hf.version import check_names

check_names()
