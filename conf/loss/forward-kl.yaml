name: forward-kl
