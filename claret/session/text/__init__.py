"""Language models and text encoders: a thin layer over Session and TrainSession."""
