"""Answer faster with a guess at the reply. A wrong guess costs a little time, and changes nothing."""

import time
from pathlib import Path

import mtmd

chat = mtmd.load_chat()
picture = chat.encoder.encode(Path(__file__).with_name("rocket.jpg"), max_tokens=64)
question = "Describe this picture in great detail."
guess = chat.generate(question, picture, max_new_tokens=100).text
print(guess)

for name, prediction in (("no prediction", None), ("a right one", guess), ("a wrong one", "A cat asleep.")):
    start = time.perf_counter()
    reply = chat.generate(question, picture, max_new_tokens=100, prediction=prediction)
    rate = reply.completion_tokens / (time.perf_counter() - start)
    print(f"{name}: {rate:.0f} tokens a second, {'the same' if reply.text == guess else 'another'} reply")
