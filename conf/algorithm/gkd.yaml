name: gkd
