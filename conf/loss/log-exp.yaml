name: log-exp
