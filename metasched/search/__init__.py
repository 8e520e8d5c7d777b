"""The search. It knows spaces, cost models and runners only through the protocols in `interfaces`."""
