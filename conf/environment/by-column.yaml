name: by-column
