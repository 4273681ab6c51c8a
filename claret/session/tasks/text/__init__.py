"""Rows of text, chats and their tokens, and the folder that a text model is published in."""
