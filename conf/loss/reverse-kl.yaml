name: reverse-kl
