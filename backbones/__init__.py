"""The families of networks behind models.Backbone, and their weights."""
