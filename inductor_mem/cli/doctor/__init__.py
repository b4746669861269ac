"""Checks an installation. torch is imported only in a child process, because bad settings make its import abort."""
