"""Continue a prompt.

    plait generate runs/ecoli --prompt ATGAAACGC --max-new-tokens 300 --top-k 4

Other flags are those of train.py that describe the model, such as --precision and --model-size. Under torchrun, the
ranks share the model by tensor parallelism.
"""

from itertools import islice, takewhile

from errors import Parser, require
from model.sampling import generate
from run.flags import parse_with_flags
from run.inference import open_model


def main(argv: list[str]) -> None:
    parser = Parser("plait generate", __doc__)
    add = parser.add_argument
    add("checkpoint", help="anything that --ckpt-dir reads")
    add("--prompt", required=True, metavar="TEXT")
    add("--max-new-tokens", type=int, default=200, metavar="N", help="fewer if the document ends (default: 200)")
    add("--temperature", type=float, default=1.0, metavar="X", help="0 always takes the likeliest token (default: 1)")
    add("--top-k", type=int, metavar="N", help="draw from the N likeliest tokens only")
    add("--top-p", type=float, default=1.0, metavar="X", help="and from the fewest that have this much probability")
    add("--seed", type=int, default=1234, metavar="N")
    args, flags = parse_with_flags(parser, argv)
    require(args.prompt, "--prompt is empty; a model needs one token to start from")
    require(args.max_new_tokens >= 0, f"--max-new-tokens is {args.max_new_tokens}, but must be 0 or more")
    require(args.temperature >= 0, f"--temperature is {args.temperature}, but must be 0 or more")
    require(args.top_k is None or args.top_k > 0, f"--top-k is {args.top_k}, but must be 1 or more")
    require(0 < args.top_p <= 1, f"--top-p is {args.top_p}, but must be above 0 and at most 1")

    with open_model(args.checkpoint, flags) as loaded:
        s, tokenizer, text = loaded.s, loaded.tokenizer, args.prompt
        if loaded.dna and set(text.upper()) <= set("ACGTN"):  # training shows DNA in upper case only
            text = text.upper()
        prompt = tokenizer.encode(text)
        require(max(prompt) < s.vocabulary, f"--prompt holds the id {max(prompt)}; the model has {s.vocabulary}")
        require(
            len(prompt) <= s.seq_length,
            f"--prompt has {len(prompt)} tokens, more than the model's --seq-length {s.seq_length}; shorten it",
        )
        context, choices = min(s.seq_length, len(prompt) + args.max_new_tokens), min(s.vocabulary, tokenizer.vocab_size)
        how = {"temperature": args.temperature, "top_k": args.top_k, "top_p": args.top_p, "seed": args.seed % 2**63}
        drawn = generate(loaded.model, prompt, context=context, choices=choices, **how)
        tokens = list(takewhile(lambda token: token != tokenizer.eod, islice(drawn, args.max_new_tokens)))
        if loaded.grid.world.rank == 0:
            print(tokenizer.decode(prompt + tokens))
