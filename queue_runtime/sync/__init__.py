"""The sync forms of the async calls, and the threads behind them."""
