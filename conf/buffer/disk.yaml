name: disk
