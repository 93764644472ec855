"""Internal: text generation. One engine schedules, executes and samples for every task."""
