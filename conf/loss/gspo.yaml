name: gspo
