from threading import Event

heartbeat = Event()  # Set by whatever makes progress, and cleared by the watchdog.
