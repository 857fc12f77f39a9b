"""Facts about a model from its config, without its weights. All but `facts` import torch, and run in the helper."""
