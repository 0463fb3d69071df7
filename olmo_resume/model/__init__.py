"""The transformer, under the parameter names of classic OLMo."""
