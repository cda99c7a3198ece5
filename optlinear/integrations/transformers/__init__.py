"""Loading, building and saving transformers' models. Importing this refuses a version that cannot work."""

from optlinear.integrations.transformers.version import check_names

check_names()
