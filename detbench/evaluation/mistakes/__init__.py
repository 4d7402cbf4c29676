"""Single mistakes of the model or of the labels: `findings` picks them, and `crops` shows them."""
