path: ibm-granite/granite-3.1-3b-a800m-instruct
