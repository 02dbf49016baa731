name: regex
