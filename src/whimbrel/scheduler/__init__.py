"""Decides what runs in each step, and in which pages. Integers only: no tensor, no model."""

from whimbrel.scheduler.scheduler import Scheduler

__all__ = ["Scheduler"]
