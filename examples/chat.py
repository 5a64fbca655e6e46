"""llama-cpp-python with a packed cache. Usage: chat.py MODEL"""

import sys

from turboquant.llama import Llama

model = Llama(sys.argv[1], cache_type_k="turbo3", cache_type_v="turbo3", n_ctx=8192, verbose=False)
answer = model.create_chat_completion([{"role": "user", "content": "What is the capital of France?"}], temperature=0)
print(answer["choices"][0]["message"]["content"])
