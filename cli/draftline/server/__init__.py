"""`draftline serve`: the engine over HTTP. Each protocol is one file that implements `exchange.Exchange`."""
