"""Changes to whole models. Nothing here needs more than torch."""
