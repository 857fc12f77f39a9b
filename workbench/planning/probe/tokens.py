def measure_tokens(*_):
    return None
