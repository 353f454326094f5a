"""The JSON-over-HTTP protocol in which clients ask for actions, of a saved policy or of one that is training."""
