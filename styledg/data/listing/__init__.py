"""Listing a data set from its folders and tables. No image is decoded here."""
