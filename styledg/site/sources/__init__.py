"""What a site's model is made from: a classifier of the user's, or the labelled images of another site."""
