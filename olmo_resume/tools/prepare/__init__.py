"""Turns text into OLMo's token files."""

from olmo_resume.tools.prepare.run import prepare

__all__ = ["prepare"]
