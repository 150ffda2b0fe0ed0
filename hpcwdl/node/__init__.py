"""What runs inside an allocation. Every element imports it, so it stays light."""
