"""Runs that start by the clock. Any replica may fire a schedule, and none leads."""
