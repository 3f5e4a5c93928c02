"""nirnav's own Lava processes, all of which run on the host.

They have their own directory because Lava, to find a process's models, executes every module in
the process's directory.
"""
