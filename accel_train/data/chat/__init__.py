"""Chats: as files hold them, through a template, and as tokens."""
