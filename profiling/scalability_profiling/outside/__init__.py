"""Code that runs beside training, in processes of its own. A rank never imports it."""
