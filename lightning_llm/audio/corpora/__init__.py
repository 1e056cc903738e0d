"""Speech corpora as they are published: which files name the clips, and how many hours those stand for."""
