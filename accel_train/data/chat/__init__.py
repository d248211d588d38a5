"""This package reads chats as files hold them, puts them through a template, and tokenises them."""
