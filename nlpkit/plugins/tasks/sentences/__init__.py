"""Sentence-BERT (Reimers and Gurevych, 2019): one vector per text, compared by their similarity."""
