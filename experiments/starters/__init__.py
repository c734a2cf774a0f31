"""The projects that `drillyard init` copies. Their data is model-written."""
