"""The user's own classes in the stored pickles, which name this module."""

import torch


class Mlp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj = torch.nn.Linear(64, 32)
        self.up_proj = torch.nn.Linear(64, 32)
        self.down_proj = torch.nn.Linear(32, 64)
        self.act_fn = torch.nn.SiLU()

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class Attention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj = torch.nn.Linear(64, 32)
        self.k_proj = torch.nn.Linear(64, 16, bias=False)
        self.v_proj = torch.nn.Linear(64, 16)

    def forward(self, x):
        return torch.cat([self.q_proj(x), self.k_proj(x), self.v_proj(x)], dim=-1)
