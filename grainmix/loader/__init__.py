"""The datasets that users build, and the iterator behind them."""
