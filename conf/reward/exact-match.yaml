name: exact-match
