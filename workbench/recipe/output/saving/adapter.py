from .adapter_files import save_adapter

save_weights = save_adapter
