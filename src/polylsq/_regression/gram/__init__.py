"""Models with several variables, covariates or seasonal terms, fitted from a Gram matrix."""
