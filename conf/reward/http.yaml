name: http
