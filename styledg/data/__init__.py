"""From files to pixels: layouts, tables, decoding, copies, and the pixel cache."""
