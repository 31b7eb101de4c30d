"""What the console and the command line share for approvers: the record, and answering several at once."""
