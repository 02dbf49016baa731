def vowels(prompts, responses):
    return [
        sum(map(response.count, "aeiou")) / (1 + len(response)) + len(prompt) / 50 + len(response) / 100
        for prompt, response in zip(prompts, responses, strict=True)
    ]
