name: on-policy
