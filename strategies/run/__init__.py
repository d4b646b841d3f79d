"""The one path of every strategy: select, collect, release, commit."""
