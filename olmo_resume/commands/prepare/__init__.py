"""Turns text, conversations and token ids into OLMo's token files."""

from olmo_resume.commands.prepare.run import prepare

__all__ = ["prepare"]
